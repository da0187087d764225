# SPDX-License-Identifier: GPL-2.0-only
obj-y += veil.o
veil-y := call.o device.o
