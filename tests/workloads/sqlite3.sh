# shellcheck shell=sh
BUILD_CC=gcc ./configure CFLAGS=-O0 --disable-shared --disable-tcl --disable-readline --disable-load-extension
make libsqlite3.la shell.c
$CC -DSQLITE_OMIT_LOAD_EXTENSION -c shell.c
keep sqlite3 shell.o sqlite3.o
