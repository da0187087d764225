// SPDX-License-Identifier: GPL-2.0-only
/* Has sites for another module's key and static calls, which may have changed before it loads. */
#include "subject.h"

MODULE_DESCRIPTION("A subject for the tests of Veil's kci");
MODULE_LICENSE("GPL");
