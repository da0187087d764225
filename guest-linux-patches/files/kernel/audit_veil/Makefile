# SPDX-License-Identifier: GPL-2.0-only
obj-y += ahead.o config.o format.o match.o queue.o relay.o
