"""From a formula in lme4's syntax and a data frame to the arguments of `jbrnn.fit`.

`syntax.py` reads the formula, and `variables.py` evaluates its parts on a frame. `fixed_part.py`
and `random_part.py` code the two sides, and `design.py` joins them into x and the kernel terms.
"""
