# shellcheck shell=sh
BUILD_CC=gcc ./configure CFLAGS="${OPTIMISE:--O0}" --disable-shared --disable-tcl --disable-readline --disable-load-extension
make libsqlite3.la shell.c
$CC -DSQLITE_OMIT_LOAD_EXTENSION -c shell.c
keep sqlite3 shell.o sqlite3.o
if [ "$OPTIMISE" ]; then
	$CC "$OPTIMISE" -I. -c test/speedtest1.c
	keep speedtest1 speedtest1.o sqlite3.o
fi
