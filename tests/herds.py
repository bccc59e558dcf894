"""A small herd, and its files in each format, written here from the formats' descriptions."""

import pathlib

import numpy as np
import pandas as pd

N, P, FOUNDERS = 60, 40, 10
NAMES, MARKERS = [f"cow{i}" for i in range(N)], [f"m{j}" for j in range(P)]
CHROMOSOMES, POSITIONS = (
    [str(1 + j // 20) for j in range(P)],
    [100 * (1 + j % 20) for j in range(P)],
)


def _bred():
    rng = np.random.default_rng(2)
    strands, parents = list(rng.integers(2, size=(FOUNDERS, 2, P))), [(-1, -1)] * FOUNDERS
    for i in range(FOUNDERS, N):
        parents.append(pair := rng.choice(i, 2, replace=False))
        strands.append(np.array([np.choose(rng.integers(2, size=P), strands[a]) for a in pair]))
    counts, parents = np.sum(strands, axis=1).astype(float), np.array(parents)
    merit = (counts - 1) @ rng.normal(0, 0.3, (P, 2)) @ [[1, 0.6], [0, 0.8]]
    records = pd.DataFrame({"animal": NAMES, "sex": np.tile(["f", "m"], N // 2)})
    records["pen"] = [f"pen{i % 7}" for i in range(N)]
    y = (
        merit
        + rng.normal(size=(N, 2))
        + 2 * (np.arange(N) % 2)[:, None]
        + rng.normal(size=(7, 2))[np.arange(N) % 7]
    )
    records[["milk", "fat"]] = (30 + y).round(3)
    counts[[3, 55], [1, 7]] = np.nan
    return counts, parents, records[:50]


COUNTS, PARENTS, RECORDS = _bred()  # The counts are of the allele G, against A.


def kinship():
    """A = T D T', where T passes each animal's Mendelian sample on to its offspring."""
    paths = np.zeros((N, N))
    for i, pair in enumerate(PARENTS[FOUNDERS:], FOUNDERS):
        paths[i, pair] = 0.5
    flow, variances = np.linalg.inv(np.eye(N) - paths), np.ones(N)
    for i, pair in enumerate(PARENTS[FOUNDERS:], FOUNDERS):
        variances[i] = 1 - np.sum(flow[pair] ** 2 @ variances) / 4
    return flow * variances @ flow.T


def pedigree(unknown="0"):
    names = np.array([*NAMES, unknown])
    return pd.DataFrame(
        {"animal": NAMES, "sire": names[PARENTS[:, 0]], "dam": names[PARENTS[:, 1]]}
    )


def _lines(path, rows, sep):
    pathlib.Path(path).write_text("".join(sep.join(map(str, row)) + "\n" for row in rows))
    return path


def _spelt(counts, words):
    return np.array(words)[np.nan_to_num(counts, nan=3).astype(int)]


def bed(stem="herd", animals=slice(None), markers=slice(None), phenotypes=None):
    counts, names = COUNTS[animals][:, markers], np.array(NAMES)[animals]
    codes = np.pad(_spelt(counts.T, [3, 2, 0, 1]), ((0, 0), (0, -len(names) % 4)))
    packed = codes.reshape(len(codes), -1, 4) @ [1, 4, 16, 64]
    pathlib.Path(f"{stem}.bed").write_bytes(b"\x6c\x1b\x01" + packed.astype("u1").tobytes())
    each = zip(CHROMOSOMES, MARKERS, [0] * P, POSITIONS, "G" * P, "A" * P, strict=True)
    _lines(f"{stem}.bim", list(each)[markers], "\t")
    phenotypes = [-9] * len(names) if phenotypes is None else phenotypes
    _lines(f"{stem}.fam", [(a, a, 0, 0, 2, b) for a, b in zip(names, phenotypes, strict=True)], " ")
    return f"{stem}.bed"


def raw(path="herd.raw", phenotypes=(-9,) * N):
    """It counts the other allele."""
    header = ["FID IID PAT MAT SEX PHENOTYPE", *(f"{name}_A" for name in MARKERS)]
    each = zip(NAMES, phenotypes, _spelt(COUNTS, ["2", "1", "0", "NA"]), strict=True)
    return _lines(path, [header, *([a, a, 0, 0, 2, b, *calls] for a, b, calls in each)], " ")


def vcf(path="herd.vcf", words=("0/0", "1|0", "1|1", "./."), form="GT"):
    head = [["##fileformat=VCFv4.2"], ['##FORMAT=<ID=GT,Number=1,Type=String,Description="">']]
    head += [['##FORMAT=<ID=DS,Number=A,Type=Float,Description="">']]
    head += [["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT", *NAMES]]
    each = zip(CHROMOSOMES, POSITIONS, MARKERS, _spelt(COUNTS.T, words), strict=True)
    return _lines(path, head + [[*a, "A", "G", ".", ".", ".", form, *b] for *a, b in each], "\t")


def hapmap(path="herd.hmp.txt", words=("AA", "GA", "GG", "NN"), sep="\t"):
    about = "rs# alleles chrom pos strand assembly# center protLSID assayLSID panelLSID QCcode"
    each = zip(MARKERS, CHROMOSOMES, POSITIONS, _spelt(COUNTS.T, words), strict=True)
    rows = ([name, "A/G", *place, "+", *["NA"] * 6, *calls] for name, *place, calls in each)
    return _lines(path, [[*about.split(), *NAMES], *rows], sep)


def table(path="herd.csv", offset=0):
    pd.DataFrame(COUNTS + offset, pd.Index(NAMES, name="animal"), MARKERS).to_csv(path)
    return path
