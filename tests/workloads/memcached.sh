# shellcheck shell=sh
(
	cd ../libevent || exit
	./configure CFLAGS="${OPTIMISE:--O0}" --disable-shared --disable-dependency-tracking --disable-openssl \
		--disable-samples --disable-libevent-regress
	make include/event2/event-config.h
	make libevent_core.la
	mkdir lib
	cp .libs/libevent_core.a lib/libevent.a
)
./configure CFLAGS="${OPTIMISE:--O0}" --with-libevent="$PWD/../libevent" --disable-docs --disable-dependency-tracking
make memcached
keep memcached memcached-*.o ../libevent/lib/libevent.a
