//! Name resolution in a static build.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Limits glibc to `files` and `dns`, which are built in. It would load the modules that the host's
/// `nsswitch.conf` names, and those of another version crash it.
pub fn keep_to_built_in_sources() {
    // SAFETY: both are C strings.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
