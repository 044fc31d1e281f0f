/* What programs read in /sys, by each way of getting there. */
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <sys/stat.h>

#include "checks.h"

#define DEVICE "/sys/class/infiniband/xroce_xr0"
#define PORT DEVICE "/ports/1"

/* The C library keeps this only for programs that were built before 2.33. */
int __xstat(int version, const char *path, struct stat *out) __attribute__((weak));

static const char *text_of(const char *path)
{
	static char text[128];
	FILE *file = fopen(path, "r");

	REQUIRE(file && fgets(text, sizeof(text), file) && !fclose(file));
	return text;
}

CHECK(paths)
{
	char path[PATH_MAX];
	struct dirent **names;
	struct stat info;
	glob_t found;

	REQUIRE(__xstat && !__xstat(1, "/dev/infiniband/xroce_xr0", &info) &&
		S_ISCHR(info.st_mode));
	REQUIRE(realpath(PORT "/../../device", path) && !strcmp(path, DEVICE "/device"));
	REQUIRE(!strcmp(realpath(DEVICE, NULL), DEVICE));
	REQUIRE(scandir(DEVICE "/ports", &names, NULL, alphasort) == 3);
	REQUIRE(!glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &found));
	REQUIRE(found.gl_pathc == 1 && !strcmp(found.gl_pathv[0], PORT "/state"));
	REQUIRE(!chdir(PORT) && !strcmp(text_of("state"), "4: ACTIVE\n"));
}

CHECK(attributes)
{
	struct end a = open_end();
	const uint8_t *guid = (uint8_t *)&(__be64){ibv_get_device_guid(a.context->device)};
	union ibv_gid gid;
	char want[64];

	REQUIRE(!ibv_query_gid(a.context, 1, 0, &gid));
	sprintf(want, "0000:0000:0000:0000:0000:ffff:%02x%02x:%02x%02x\n", gid.raw[12], gid.raw[13],
		gid.raw[14], gid.raw[15]);
	REQUIRE(!strcmp(text_of(PORT "/gids/0"), want));
	sprintf(want, "%02x%02x:%02xff:fe%02x:%02x%02x\n", guid[0], guid[1], guid[2], guid[5],
		guid[6], guid[7]);
	REQUIRE(!strcmp(text_of(DEVICE "/node_guid"), want));
	REQUIRE(!strcmp(text_of(PORT "/pkeys/0"), "0xffff\n"));
	REQUIRE(read(open(PORT "/gid_attrs/types/40", O_RDONLY), want, 1) == -1 && errno == EINVAL);
}

CHECK(live_counters)
{
	long words = atol(text_of(PORT "/counters/port_xmit_data"));
	long packets = atol(text_of(PORT "/hw_counters/rx_packets"));
	struct end a, b;

	open_ends(&a, &b);
	verify_transfer(&a, b.mr);
	REQUIRE(atol(text_of(PORT "/counters/port_xmit_data")) >= words + SIZE / 4);
	REQUIRE(atol(text_of(PORT "/hw_counters/rx_packets")) > packets);
}
