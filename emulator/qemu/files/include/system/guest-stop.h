/*
 * Lets a confidential guest's host decide what a reset or power-off means
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef SYSTEM_GUEST_STOP_H
#define SYSTEM_GUEST_STOP_H

/*
 * If set, this is called in the place of a reset, shutdown or suspend that
 * the guest has caused.
 */
extern void (*qemu_guest_stop_handler)(bool reset);

/*
 * If set, this sees each exit from KVM first.  It returns true if it has dealt
 * with the exit.  The BQL is not held.
 */
extern bool (*kvm_guest_exit_handler)(CPUState *cpu);

/* If set, this is called in the place of pausing a VM whose vCPU has failed. */
extern void (*kvm_guest_failure_handler)(CPUState *cpu);

#endif
