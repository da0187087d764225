# shellcheck shell=sh
./configure CFLAGS="${OPTIMISE:--O1}" --disable-dependency-tracking
make -C lib
make version.c version.h
make gzip
keep gzip ./*.o lib/libgzip.a
