# shellcheck shell=sh
# Its INSTALL file asks for this list, in a build with no loadable modules.
printf 'PLUGIN_INIT(mod_%s)\n' indexfile staticfile accesslog >src/plugin-static.h
LIGHTTPD_STATIC=yes ./configure CFLAGS="${OPTIMISE:--O0}" --enable-static --disable-shared --disable-dependency-tracking \
	--without-pcre --without-pcre2 --without-zlib
make -C src versionstamp parsers
make -C src lighttpd
keep lighttpd src/lighttpd-*.o src/ls-hpack/lighttpd-*.o
