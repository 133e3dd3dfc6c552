//! The paths that are being uploaded.
//!
//! Two schedules with one `path` could otherwise choose the same name, and then each one's retention would delete
//! the other's backup. Two one-shots could both find the path free.

use std::{
    collections::HashSet,
    sync::{Mutex, PoisonError},
};

#[derive(Default)]
pub struct Claims(Mutex<HashSet<String>>);

pub struct Claim<'a>(&'a Claims, String);

impl Claims {
    pub fn claim(&self, path: String) -> Option<Claim<'_>> {
        let is_free = self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(path.clone());
        is_free.then(|| Claim(self, path))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.1);
    }
}
