/* The calls of veil.h. The build defines the ABI_ values from veil_abi::enc. */
#define _GNU_SOURCE
#include <unistd.h>
#include <veil.h>

_Static_assert(VEIL_SEAL_TO_SIGNER == ABI_SEAL_TO_SIGNER, "veil.h differs from the ABI");
_Static_assert(VEIL_SEAL_PORTABLE == ABI_SEAL_PORTABLE, "veil.h differs from the ABI");
_Static_assert(VEIL_SEAL_OVERHEAD == ABI_SEAL_OVERHEAD, "veil.h differs from the ABI");
_Static_assert(VEIL_FLAG_DEBUG == ABI_FLAG_DEBUG, "veil.h differs from the ABI");
_Static_assert(sizeof(struct veil_identity) == ABI_IDENTITY_SIZE, "veil.h differs from the ABI");

ssize_t veil_attest(const uint8_t data[VEIL_ATTEST_DATA_SIZE], void *evidence, size_t room)
{
	return syscall(ABI_CALL_ATTEST, data, evidence, room);
}

ssize_t veil_seal(unsigned flags, const void *data, size_t size, void *sealed, size_t room)
{
	return syscall(ABI_CALL_SEAL, (unsigned long)flags, data, size, sealed, room);
}

ssize_t veil_unseal(const void *sealed, size_t size, void *data, size_t room)
{
	return syscall(ABI_CALL_UNSEAL, sealed, size, data, room);
}

ssize_t veil_secret(const char *name, void *secret, size_t room)
{
	return syscall(ABI_CALL_SECRET, name, secret, room);
}

int veil_extend(const void *data, size_t size)
{
	return syscall(ABI_CALL_EXTEND, data, size) < 0 ? -1 : 0;
}

int veil_identity(struct veil_identity *identity)
{
	return syscall(ABI_CALL_IDENTITY, identity, sizeof(*identity)) < 0 ? -1 : 0;
}
