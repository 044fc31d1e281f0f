/* Sends a program that looks for RDMA devices in /sys or /dev to the tree of xroce run. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "front.h"

#define STARTS_WITH(text, prefix) (strncmp(text, prefix, sizeof(prefix) - 1) == 0)

/* As in ../sysfs. */
#define LIVE_MARK "xroce-live "

enum {
	ROOM = 1024
};

static const char *tree_root(void)
{
	return secure_getenv("XROCE_SYSFS");
}

static bool is_ours(const char *path)
{
	return STARTS_WITH(path, "/sys/class/infiniband") || STARTS_WITH(path, "/dev/infiniband");
}

/* The path is volatile because the headers promise that it is not NULL, and callers do not. */
static const char *redirect(const char *volatile path, char room[ROOM])
{
	const char *root = path && is_ours(path) ? tree_root() : NULL;

	return root && snprintf(room, ROOM, "%s%s", root, path) < ROOM ? room : path;
}

/* Returns the part of an absolute path that lies within the tree, or NULL. */
static const char *within_tree(const char *path)
{
	const char *root = tree_root();

	return root && !strncmp(path, root, strlen(root)) && is_ours(path + strlen(root))
		       ? path + strlen(root)
		       : NULL;
}

/*
 * If fd is a live file, puts the attribute's present value in its place. That goes by
 * the file and not by its path, which may be relative. Gives 0 or an errno.
 */
static int bring_to_life(const char *path, int fd)
{
	char placeholder[256] = "";
	struct stat file;
	int error, live;

	if (this_thread.in_core || (path[0] == '/' && !within_tree(path)) || fstat(fd, &file) ||
	    (file.st_mode & (S_IFMT | S_ISVTX)) != (S_IFREG | S_ISVTX) ||
	    pread(fd, placeholder, sizeof(placeholder) - 1, 0) < 0 ||
	    !STARTS_WITH(placeholder, LIVE_MARK))
		return 0;
	error = CALL(coreOpenLiveFile, placeholder, &live);
	if (error)
		return error;
	error = dup3(live, fd, fcntl(fd, F_GETFD) ? O_CLOEXEC : 0) < 0 ? errno : 0;
	close(live);
	return error;
}

static int opened(const char *path, int fd)
{
	int error = fd < 0 ? 0 : bring_to_life(path, fd);

	if (!error)
		return fd;
	close(fd);
	return as_status(error);
}

static FILE *opened_stream(const char *path, FILE *stream)
{
	int error = stream ? bring_to_life(path, fileno(stream)) : 0;

	if (error)
		fclose(stream);
	return AS_POINTER(error, stream);
}

/* A resolved path is given back as the program knows it. */
static char *resolved(const char *path, char *result)
{
	const char *inner = result ? within_tree(result) : NULL;

	return inner ? memmove(result, inner, strlen(inner) + 1) : result;
}

#define AS_IT_IS(path, result) (result)

#define REDIRECT_THEN(finish, type, name, parameters, arguments)                                   \
	type name parameters;                                                                      \
	type name parameters                                                                       \
	{                                                                                          \
		char room[ROOM];                                                                   \
		path = redirect(path, room);                                                       \
		return finish(path, NEXT(name) arguments);                                         \
	}

#define REDIRECT(...) REDIRECT_THEN(AS_IT_IS, __VA_ARGS__)

#define REDIRECT_OPEN(name, parameters, arguments)                                                 \
	int name parameters                                                                        \
	{                                                                                          \
		char room[ROOM];                                                                   \
		mode_t mode = 0;                                                                   \
		va_list rest;                                                                      \
		va_start(rest, flags);                                                             \
		if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE)                           \
			mode = va_arg(rest, mode_t);                                               \
		va_end(rest);                                                                      \
		path = redirect(path, room);                                                       \
		return opened(path, NEXT(name) arguments);                                         \
	}

#define REDIRECT_SCAN(name, entry)                                                                 \
	REDIRECT(int, name,                                                                        \
		 (const char *path, struct entry ***out, int (*keep)(const struct entry *),        \
		  int (*compare)(const struct entry **, const struct entry **)),                   \
		 (path, out, keep, compare))

/* Programs built before glibc 2.33 call these, which it now offers to no one else. */
#define OLD_STAT(suffix)                                                                           \
	int __xstat##suffix(int version, const char *path, struct stat##suffix *out)               \
	{                                                                                          \
		return stat##suffix(path, out);                                                    \
	}                                                                                          \
	int __lxstat##suffix(int version, const char *path, struct stat##suffix *out)              \
	{                                                                                          \
		return lstat##suffix(path, out);                                                   \
	}                                                                                          \
	int __fxstatat##suffix(int version, int dir, const char *path, struct stat##suffix *out,   \
			       int flags)                                                          \
	{                                                                                          \
		return fstatat##suffix(dir, path, out, flags);                                     \
	}

/* The C library's glob would not call the functions here. Its results then need no mending. */
#define REDIRECT_GLOB(suffix)                                                                      \
	int glob##suffix(const char *pattern, int flags, int (*report)(const char *, int),         \
			 glob##suffix##_t *out)                                                    \
	{                                                                                          \
		if (is_ours(pattern) && !(flags & GLOB_ALTDIRFUNC)) {                              \
			flags |= GLOB_ALTDIRFUNC;                                                  \
			out->gl_opendir = (void *)opendir;                                         \
			out->gl_readdir = (void *)readdir##suffix;                                 \
			out->gl_closedir = (void *)closedir;                                       \
			out->gl_stat = stat##suffix;                                               \
			out->gl_lstat = lstat##suffix;                                             \
		}                                                                                  \
		return NEXT(glob##suffix)(pattern, flags, report, out);                            \
	}

/* clang-format off */
REDIRECT_OPEN(open, (const char *path, int flags, ...), (path, flags, mode))
REDIRECT_OPEN(open64, (const char *path, int flags, ...), (path, flags, mode))
REDIRECT_OPEN(openat, (int dir, const char *path, int flags, ...), (dir, path, flags, mode))
REDIRECT_OPEN(openat64, (int dir, const char *path, int flags, ...), (dir, path, flags, mode))
REDIRECT_THEN(opened, int, __open_2, (const char *path, int flags), (path, flags))
REDIRECT_THEN(opened, int, __open64_2, (const char *path, int flags), (path, flags))
REDIRECT_THEN(opened, int, __openat_2, (int dir, const char *path, int flags), (dir, path, flags))
REDIRECT_THEN(opened, int, __openat64_2, (int dir, const char *path, int flags), (dir, path, flags))
REDIRECT_THEN(opened_stream, FILE *, fopen, (const char *path, const char *mode), (path, mode))
REDIRECT_THEN(opened_stream, FILE *, fopen64, (const char *path, const char *mode), (path, mode))
REDIRECT_THEN(resolved, char *, __realpath_chk, (const char *path, char *out, size_t size),
	      (path, out, size))
REDIRECT_THEN(resolved, char *, canonicalize_file_name, (const char *path), (path))
REDIRECT_SCAN(scandir, dirent)
REDIRECT_SCAN(scandir64, dirent64)
REDIRECT(int, chdir, (const char *path), (path))
REDIRECT(int, eaccess, (const char *path, int mode), (path, mode))
REDIRECT(int, euidaccess, (const char *path, int mode), (path, mode))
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
REDIRECT(ssize_t, readlinkat, (int dir, const char *path, char *out, size_t size),
	 (dir, path, out, size))
REDIRECT(ssize_t, __readlink_chk, (const char *path, char *out, size_t size, size_t limit),
	 (path, out, size, limit))
REDIRECT(ssize_t, listxattr, (const char *path, char *out, size_t size), (path, out, size))
REDIRECT(ssize_t, llistxattr, (const char *path, char *out, size_t size), (path, out, size))
REDIRECT(ssize_t, getxattr, (const char *path, const char *name, void *out, size_t size),
	 (path, name, out, size))
REDIRECT(ssize_t, lgetxattr, (const char *path, const char *name, void *out, size_t size),
	 (path, name, out, size))
REDIRECT_GLOB()
REDIRECT_GLOB(64)
OLD_STAT()
OLD_STAT(64)
/* clang-format on */

/* Before glibc 2.36, dlsym would find the ancient realpath, which needs a buffer. */
char *realpath(const char *path, char *out)
{
	return __realpath_chk(path, out, PATH_MAX);
}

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
