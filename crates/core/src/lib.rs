//! API types, lease election, etcd access, scheduling and the process runtime of Quorate.
