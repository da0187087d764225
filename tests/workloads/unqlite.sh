# shellcheck shell=sh
# It has no Makefile and no program of its own, so make's built-in rule compiles it and our driver.
cp "$RECIPES/unqlite_driver.c" .
make CFLAGS="-w $OPTIMISE" unqlite.o unqlite_driver.o
keep unqlite unqlite_driver.o unqlite.o
