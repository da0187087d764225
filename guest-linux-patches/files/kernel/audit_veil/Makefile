# SPDX-License-Identifier: GPL-2.0-only
obj-y += ahead.o call.o config.o end.o format.o match.o payer.o queue.o record.o relay.o \
	 room.o rules.o watch.o
