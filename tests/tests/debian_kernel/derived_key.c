/* derived_key VMPL FIELDS: prints the key that the secure processor derives, in hex. */
#include <fcntl.h>
#include <linux/sev-guest.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

enum { KEY_OFFSET = 32, KEY_SIZE = 32 };

int main(int argc, char **argv)
{
	struct snp_derived_key_req request = { 0 };
	struct snp_derived_key_resp reply = { 0 };
	struct snp_guest_request_ioctl message = {
		.msg_version = 1,
		.req_data = (__u64)&request,
		.resp_data = (__u64)&reply,
	};
	__u32 status;

	if (argc != 3)
		return 2;
	request.vmpl = strtoul(argv[1], NULL, 0);
	request.guest_field_select = strtoul(argv[2], NULL, 0);

	if (ioctl(open("/dev/sev-guest", O_RDWR), SNP_GET_DERIVED_KEY, &message)) {
		perror("SNP_GET_DERIVED_KEY");
		return 1;
	}
	memcpy(&status, reply.data, sizeof(status));
	if (status) {
		fprintf(stderr, "refused with status %#x\n", status);
		return 1;
	}
	for (int i = 0; i < KEY_SIZE; i++)
		printf("%02x", reply.data[KEY_OFFSET + i]);
	return 0;
}
