% Writes MATLAB's samples: octave write.m
x = reshape(1:12, 4, 3) / 2;
t = [0.5; NaN; 2.5; 3.5];
save -v6 rows.mat x t
x = x';
t = t';
save -v7 columns.mat x t
