/* Sends a program that looks for RDMA devices in /sys or /dev to the tree of xroce run. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "front.h"

#define STARTS_WITH(text, prefix) (strncmp(text, prefix, sizeof(prefix) - 1) == 0)

/* The path is volatile because the headers promise that it is not NULL, and callers do not. */
static const char *redirect(const char *volatile path, char *room, size_t size)
{
	const char *root;

	if (!path ||
	    !(STARTS_WITH(path, "/sys/class/infiniband") || STARTS_WITH(path, "/dev/infiniband")))
		return path;
	root = secure_getenv("XROCE_SYSFS");
	if (!root || (size_t)snprintf(room, size, "%s%s", root, path) >= size)
		return path;
	return room;
}

#define REDIRECT(type, name, parameters, arguments)                                                \
	type name parameters;                                                                      \
	type name parameters                                                                       \
	{                                                                                          \
		char room[1024];                                                                   \
		path = redirect(path, room, sizeof(room));                                         \
		return NEXT(name) arguments;                                                       \
	}

#define REDIRECT_OPEN(name, parameters, arguments)                                                 \
	int name parameters                                                                        \
	{                                                                                          \
		char room[1024];                                                                   \
		mode_t mode = 0;                                                                   \
		va_list rest;                                                                      \
		va_start(rest, flags);                                                             \
		if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE)                           \
			mode = va_arg(rest, mode_t);                                               \
		va_end(rest);                                                                      \
		path = redirect(path, room, sizeof(room));                                         \
		return NEXT(name) arguments;                                                       \
	}

/* clang-format off */
REDIRECT_OPEN(open, (const char *path, int flags, ...), (path, flags, mode))
REDIRECT_OPEN(open64, (const char *path, int flags, ...), (path, flags, mode))
REDIRECT_OPEN(openat, (int dir, const char *path, int flags, ...), (dir, path, flags, mode))
REDIRECT_OPEN(openat64, (int dir, const char *path, int flags, ...), (dir, path, flags, mode))
REDIRECT(int, __open_2, (const char *path, int flags), (path, flags))
REDIRECT(int, __open64_2, (const char *path, int flags), (path, flags))
REDIRECT(FILE *, fopen, (const char *path, const char *mode), (path, mode))
REDIRECT(FILE *, fopen64, (const char *path, const char *mode), (path, mode))
REDIRECT(DIR *, opendir, (const char *path), (path))
REDIRECT(int, access, (const char *path, int mode), (path, mode))
REDIRECT(int, faccessat, (int dir, const char *path, int mode, int flags), (dir, path, mode, flags))
REDIRECT(int, stat, (const char *path, struct stat *out), (path, out))
REDIRECT(int, stat64, (const char *path, struct stat64 *out), (path, out))
REDIRECT(int, lstat, (const char *path, struct stat *out), (path, out))
REDIRECT(int, lstat64, (const char *path, struct stat64 *out), (path, out))
REDIRECT(int, fstatat, (int dir, const char *path, struct stat *out, int flags),
	 (dir, path, out, flags))
REDIRECT(int, fstatat64, (int dir, const char *path, struct stat64 *out, int flags),
	 (dir, path, out, flags))
REDIRECT(int, statx, (int dir, const char *path, int flags, unsigned int mask, struct statx *out),
	 (dir, path, flags, mask, out))
REDIRECT(ssize_t, readlink, (const char *path, char *out, size_t size), (path, out, size))
REDIRECT(ssize_t, getxattr, (const char *path, const char *name, void *out, size_t size),
	 (path, name, out, size))
REDIRECT(ssize_t, lgetxattr, (const char *path, const char *name, void *out, size_t size),
	 (path, name, out, size))
/* clang-format on */

const char *ibv_get_sysfs_path(void)
{
	return "/sys";
}

/* Returns the length of the file's text, without its newline. */
int ibv_read_sysfs_file(const char *dir, const char *file, char *out, size_t size)
{
	char path[PATH_MAX];
	ssize_t length;
	int fd;

	if ((size_t)snprintf(path, sizeof(path), "%s/%s", dir, file) >= sizeof(path))
		return as_status(ENAMETOOLONG);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return -1;
	length = read(fd, out, size);
	close(fd);
	if (length > 0 && out[length - 1] == '\n')
		length--;
	if (length < 0 || (size_t)length == size)
		return as_status(length < 0 ? EIO : EOVERFLOW);
	out[length] = '\0';
	return length;
}
