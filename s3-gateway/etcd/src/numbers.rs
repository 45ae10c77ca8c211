//! The numbers by which etcd names its revisions and its leases.

/// etcd's count of its changes. 0 stands for "never".
pub type Revision = i64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaseId(pub i64);
