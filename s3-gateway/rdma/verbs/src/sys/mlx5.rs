//! From `infiniband/mlx5dv.h`, for the dynamically connected transport. C's enumerations are `u32` here.

use super::declare::{constants, library, structures};
use super::verbs::{ibv_ah, ibv_context, ibv_device, ibv_qp, ibv_qp_ex, ibv_qp_init_attr_ex};

constants! {
    MLX5DV_DCTYPE_DCT: u32 = 1;
    MLX5DV_DCTYPE_DCI: u32 = 2;
    MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS: u64 = 1;
    MLX5DV_QP_INIT_ATTR_MASK_DC: u64 = 1 << 1;
    MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE: u32 = 1 << 3;
}

structures! {
    whole mlx5dv_dc_init_attr {
        dc_type: u32,
        dct_access_key: u64,
    }

    whole mlx5dv_qp_init_attr {
        comp_mask: u64,
        create_flags: u32,
        dc_init_attr: mlx5dv_dc_init_attr,
        _send_ops_flags: u64,
    }

    prefix mlx5dv_qp_ex {
        _comp_mask: u64,
        wr_set_dc_addr: Option<unsafe extern "C" fn(*mut mlx5dv_qp_ex, *mut ibv_ah, u32, u64)>,
    }
}

library! {
    Mlx5 = load_mlx5("libmlx5.so.1");

    fn mlx5dv_is_supported(device: *mut ibv_device) -> bool;
    fn mlx5dv_create_qp(
        context: *mut ibv_context, attributes: *mut ibv_qp_init_attr_ex, mlx5_attributes: *mut mlx5dv_qp_init_attr,
    ) -> *mut ibv_qp;
    fn mlx5dv_qp_ex_from_ibv_qp_ex(queue_pair: *mut ibv_qp_ex) -> *mut mlx5dv_qp_ex;
}
