/*
 * Symbols that must exist for programs, and the providers that they link, to load.
 * This file includes no RDMA header: one function serves for many prototypes.
 */
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

static int fail_with_code(void)
{
	return errno = EOPNOTSUPP;
}

static long fail_with_status(void)
{
	errno = EOPNOTSUPP;
	return -1;
}

static void *fail_with_null(void)
{
	errno = EOPNOTSUPP;
	return NULL;
}

static void do_nothing(void)
{
}

#define CODE(name) int name(void) __attribute__((alias("fail_with_code")))
#define STATUS(name) long name(void) __attribute__((alias("fail_with_status")))
#define POINTER(name) void *name(void) __attribute__((alias("fail_with_null")))
#define NOTHING(name) void name(void) __attribute__((alias("do_nothing")))

/* Objects of other processes, and memory of other devices. */
POINTER(ibv_import_device);
POINTER(ibv_import_pd);
POINTER(ibv_import_mr);
POINTER(ibv_import_dm);
POINTER(ibv_reg_dmabuf_mr);
NOTHING(ibv_unimport_pd);
NOTHING(ibv_unimport_mr);
NOTHING(ibv_unimport_dm);
POINTER(ibv_alloc_dmah);
CODE(ibv_dealloc_dmah);
STATUS(ibv_dm_export_dmabuf_fd);

/* Completion counters. */
POINTER(ibv_create_comp_cntr);
CODE(_ibv_query_comp_cntr_caps);
CODE(ibv_destroy_comp_cntr);
CODE(ibv_inc_comp_cntr);
CODE(ibv_inc_err_comp_cntr);
CODE(ibv_qp_attach_comp_cntr);
CODE(ibv_read_comp_cntr);
CODE(ibv_read_err_comp_cntr);
CODE(ibv_set_comp_cntr);
CODE(ibv_set_err_comp_cntr);

/* For hardware providers, which announce themselves at load and then find no device. */
bool verbs_allow_disassociate_destroy;
POINTER(ibv_dmabuf_heap_alloc);
POINTER(ibv_dmabuf_heap_cc_shared_init);
NOTHING(ibv_dmabuf_heap_destroy);
NOTHING(ibv_dmabuf_heap_free);
NOTHING(__verbs_log);
NOTHING(verbs_init_cq);
NOTHING(verbs_set_ops);
NOTHING(verbs_uninit_context);
NOTHING(ibv_copy_ah_attr_from_kern);
NOTHING(ibv_copy_qp_attr_from_kern);
NOTHING(ibv_copy_path_rec_from_kern);
NOTHING(ibv_copy_path_rec_to_kern);
POINTER(verbs_open_device);
POINTER(_verbs_init_and_alloc_context);
STATUS(ibv_read_ibdev_sysfs_file);
CODE(ibv_resolve_eth_l2_from_gid);
CODE(__ioctl_final_num_attrs);
CODE(execute_ioctl);
CODE(ibv_cmd_advise_mr);
CODE(ibv_cmd_alloc_dm);
CODE(ibv_cmd_alloc_dmah);
CODE(ibv_cmd_alloc_mw);
CODE(ibv_cmd_alloc_pd);
CODE(ibv_cmd_attach_mcast);
CODE(ibv_cmd_close_xrcd);
CODE(ibv_cmd_create_ah);
CODE(ibv_cmd_create_comp_cntr);
CODE(ibv_cmd_create_counters);
CODE(ibv_cmd_create_cq);
CODE(ibv_cmd_create_cq_ex);
CODE(ibv_cmd_create_cq_ex2);
CODE(ibv_cmd_create_flow);
CODE(ibv_cmd_create_flow_action_esp);
CODE(ibv_cmd_create_qp);
CODE(ibv_cmd_create_qp_ex);
CODE(ibv_cmd_create_qp_ex2);
CODE(ibv_cmd_create_rwq_ind_table);
CODE(ibv_cmd_create_srq);
CODE(ibv_cmd_create_srq_ex);
CODE(ibv_cmd_create_wq);
CODE(ibv_cmd_dealloc_mw);
CODE(ibv_cmd_dealloc_pd);
CODE(ibv_cmd_dereg_mr);
CODE(ibv_cmd_destroy_ah);
CODE(ibv_cmd_destroy_comp_cntr);
CODE(ibv_cmd_destroy_counters);
CODE(ibv_cmd_destroy_cq);
CODE(ibv_cmd_destroy_flow);
CODE(ibv_cmd_destroy_flow_action);
CODE(ibv_cmd_destroy_qp);
CODE(ibv_cmd_destroy_rwq_ind_table);
CODE(ibv_cmd_destroy_srq);
CODE(ibv_cmd_destroy_wq);
CODE(ibv_cmd_detach_mcast);
CODE(ibv_cmd_export_dmabuf_fd);
CODE(ibv_cmd_free_dm);
CODE(ibv_cmd_free_dmah);
CODE(ibv_cmd_get_context);
CODE(ibv_cmd_inc_comp_cntr);
CODE(ibv_cmd_inc_err_comp_cntr);
CODE(ibv_cmd_modify_cq);
CODE(ibv_cmd_modify_flow_action_esp);
CODE(ibv_cmd_modify_qp);
CODE(ibv_cmd_modify_qp_ex);
CODE(ibv_cmd_modify_srq);
CODE(ibv_cmd_modify_wq);
CODE(ibv_cmd_open_qp);
CODE(ibv_cmd_open_xrcd);
CODE(ibv_cmd_poll_cq);
CODE(ibv_cmd_post_recv);
CODE(ibv_cmd_post_send);
CODE(ibv_cmd_post_srq_recv);
CODE(ibv_cmd_qp_attach_comp_cntr);
CODE(ibv_cmd_query_comp_cntr_caps);
CODE(ibv_cmd_query_context);
CODE(ibv_cmd_query_device_any);
CODE(ibv_cmd_query_mr);
CODE(ibv_cmd_query_port);
CODE(ibv_cmd_query_port_speed);
CODE(ibv_cmd_query_qp);
CODE(ibv_cmd_query_srq);
CODE(ibv_cmd_read_comp_cntr);
CODE(ibv_cmd_read_counters);
CODE(ibv_cmd_read_err_comp_cntr);
CODE(ibv_cmd_reg_dm_mr);
CODE(ibv_cmd_reg_dmabuf_mr);
CODE(ibv_cmd_reg_mr);
CODE(ibv_cmd_reg_mr_ex);
CODE(ibv_cmd_req_notify_cq);
CODE(ibv_cmd_rereg_mr);
CODE(ibv_cmd_resize_cq);
CODE(ibv_cmd_set_comp_cntr);
CODE(ibv_cmd_set_err_comp_cntr);

/* A provider announces itself under the number of its release's private ABI. */
#define DRIVER(tens, units) NOTHING(verbs_register_driver_##tens##units)
/* clang-format off */
#define DRIVERS(tens) \
	DRIVER(tens, 0); DRIVER(tens, 1); DRIVER(tens, 2); DRIVER(tens, 3); DRIVER(tens, 4); \
	DRIVER(tens, 5); DRIVER(tens, 6); DRIVER(tens, 7); DRIVER(tens, 8); DRIVER(tens, 9)
DRIVERS(3); DRIVERS(4); DRIVERS(5); DRIVERS(6); DRIVERS(7); DRIVERS(8); DRIVERS(9);
/* clang-format on */
