# SPDX-License-Identifier: GPL-2.0-only
obj-y += veil.o
veil-y := call.o device.o
obj-$(CONFIG_VEIL_KCI) += kci/
obj-$(CONFIG_VEIL_ENC) += enc/
