// SPDX-License-Identifier: MIT OR Apache-2.0
/* Adds the compiled rules on standard input to root's own, where auditctl can list them. */
#include <err.h>
#include <linux/audit.h>
#include <linux/netlink.h>
#include <stdio.h>
#include <sys/socket.h>

int main(void)
{
	static struct {
		struct nlmsghdr header;
		union {
			struct audit_rule_data rule;
			struct nlmsgerr answer;
			char room[16384];
		};
	} it;
	int link = socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT);

	for (int count = 1; fread(&it.rule, sizeof(it.rule), 1, stdin); count++) {
		size_t strings = NLMSG_ALIGN(it.rule.buflen);

		if (fread(it.room + sizeof(it.rule), 1, strings, stdin) != strings)
			errx(1, "rule %d is cut short", count);
		it.header = (struct nlmsghdr){
			.nlmsg_len = NLMSG_LENGTH(sizeof(it.rule) + strings),
			.nlmsg_type = AUDIT_ADD_RULE,
			.nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK,
		};
		if (send(link, &it, it.header.nlmsg_len, 0) < 0 || recv(link, &it, sizeof(it), 0) < 0)
			err(1, "netlink");
		if (it.answer.error)
			errx(1, "Linux refuses rule %d: error %d", count, -it.answer.error);
	}
	return 0;
}
