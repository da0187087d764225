# SPDX-License-Identifier: GPL-2.0-only
obj-y += account.o call.o enclave.o evict.o file.o fork.o frames.o loan.o orphan.o reclaim.o run.o
