//! One shared copy of each value that many objects repeat, such as a namespace's name.

use std::{
    borrow::Borrow,
    collections::HashSet,
    hash::Hash,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use super::Placement;

pub(super) static NAMES: Interner<str> = Interner::new();
pub(super) static PLACEMENTS: Interner<Placement> = Interner::new();

pub(super) struct Interner<T: ?Sized>(LazyLock<Mutex<HashSet<Arc<T>>>>);

impl<T: ?Sized + Eq + Hash> Interner<T> {
    const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    pub fn share(&self, value: impl Borrow<T> + Into<Arc<T>>) -> Arc<T> {
        let mut values = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shared) = values.get(value.borrow()) {
            return shared.clone();
        }
        if values.len() == values.capacity() {
            values.retain(|shared| Arc::strong_count(shared) > 1);
            // Enough room to spread the cost of the next sweep.
            let live = values.len();
            values.reserve(live / 2);
        }
        let shared = value.into();
        values.insert(shared.clone());
        shared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_in_use_stay_shared_and_the_others_are_forgotten() {
        let names = Interner::<str>::new();
        let kept = names.share("kept");
        for number in 0..1000 {
            names.share(number.to_string());
        }
        assert!(Arc::ptr_eq(&kept, &names.share("kept")));
        assert!(names.0.lock().unwrap().len() < 10);
    }
}
