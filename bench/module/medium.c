// SPDX-License-Identifier: GPL-2.0-only
#define CALLS "2000"
#include "padded.h"
