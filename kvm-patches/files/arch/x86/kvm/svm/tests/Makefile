# SPDX-License-Identifier: GPL-2.0

obj-$(CONFIG_KVM_AMD_VMPL_KUNIT_TEST) += vmpl_rules_kunit.o
vmpl_rules_kunit-y := vmpl_rules_test.o vmpl_vectors.o

AFLAGS_vmpl_vectors.o := -Wa,-I$(src)
$(obj)/vmpl_vectors.o: $(src)/vmpl_rules.vectors
