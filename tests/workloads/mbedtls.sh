# shellcheck shell=sh
make -C library CFLAGS="${OPTIMISE:--O1}" static
make CFLAGS=-Iinclude programs/test/selftest.o -f /dev/null
keep mbedtls-selftest programs/test/selftest.o library/libmbedtls.a library/libmbedx509.a library/libmbedcrypto.a
mkdir -p "$OUT/mbedtls/lib"
cp library/*.a "$OUT/mbedtls/lib"
cp -R include "$OUT/mbedtls"
