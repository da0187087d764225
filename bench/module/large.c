// SPDX-License-Identifier: GPL-2.0-only
#define CALLS "20000"
#include "padded.h"
