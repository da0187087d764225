# SPDX-License-Identifier: GPL-2.0-only
obj-y += certificates.o items.o job.o lock.o module.o patch.o

# For the private headers that declare the symbol tables and the list of modules.
ccflags-y += -I$(srctree)/kernel
