/* Uses each call of veil.h, then prints the measurement, the flags and the register. */
#define _GNU_SOURCE
#include <veil.h>

#include "check.h"

static void print(const uint8_t bytes[32])
{
	for (int i = 0; i < 32; i++)
		printf("%02x", bytes[i]);
	puts("");
}

static void check_sealing(void)
{
	char sealed[6 + VEIL_SEAL_OVERHEAD], opened[6];

	CHECK(veil_seal(0, "plain", 6, NULL, 0) == sizeof(sealed));
	FAILS(veil_seal(0, "plain", 6, sealed, sizeof(sealed) - 1), ERANGE);
	FAILS(veil_seal(0, (void *)1, 6, sealed, sizeof(sealed)), EFAULT);
	FAILS(veil_seal(VEIL_SEAL_TO_SIGNER, "plain", 6, sealed, sizeof(sealed)), ENOKEY);
	FAILS(veil_seal(VEIL_SEAL_PORTABLE, "plain", 6, sealed, sizeof(sealed)), ENOKEY);
	CHECK(veil_seal(0, "plain", 6, sealed, sizeof(sealed)) == sizeof(sealed));
	CHECK(veil_unseal(sealed, sizeof(sealed), opened, 6) == 6 && !strcmp(opened, "plain"));
	sealed[sizeof(sealed) - 1] ^= 1;
	FAILS(veil_unseal(sealed, sizeof(sealed), opened, 6), EBADMSG);
}

static void check_evidence(void)
{
	static const uint8_t data[VEIL_ATTEST_DATA_SIZE] = "chosen by the enclave";
	ssize_t size = veil_attest(data, NULL, 0);
	void *evidence = malloc(size);

	CHECK(size > 0 && veil_attest(data, evidence, size) == size);
	CHECK(memmem(evidence, size, data, sizeof(data)));
}

int main(void)
{
	struct veil_identity identity;

	CHECK(veil_extend("event", 5) == 0);
	check_sealing();
	check_evidence();
	FAILS(veil_secret("absent", NULL, 0), ENOKEY);
	CHECK(veil_identity(&identity) == 0);
	print(identity.measurement);
	printf("%d\n", (int)identity.flags);
	print(identity.extended);
	return 0;
}
