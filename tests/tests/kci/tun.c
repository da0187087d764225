// SPDX-License-Identifier: MIT OR Apache-2.0
/* Makes a TUN device, sends a datagram through it, and reads that from the device. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

int main(void)
{
	struct ifreq request = { .ifr_name = "tun0", .ifr_flags = IFF_TUN | IFF_NO_PI };
	struct sockaddr_in peer = { AF_INET, htons(9), { inet_addr("10.3.0.2") } };
	int device = open("/dev/net/tun", O_RDWR);
	int sender = socket(AF_INET, SOCK_DGRAM, 0);
	char packet[1500];
	ssize_t size;

	if (ioctl(device, TUNSETIFF, &request) ||
	    system("ifconfig tun0 10.3.0.1 pointopoint 10.3.0.2 up") ||
	    sendto(sender, "hello", 5, 0, (struct sockaddr *)&peer, sizeof(peer)) != 5)
		return 1;

	size = read(device, packet, sizeof(packet));
	return size < 0 || !memmem(packet, size, "hello", 5);
}
