//! Takes the place of `shared/` without the `redis` feature, when no shared cache can exist.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::time::Duration;

use super::entry::{Lifetimes, Version};
use super::error::CacheError;
use crate::values::decision::Decision;
use crate::values::error::ConfigError;
use crate::values::quota::Quota;

pub(super) struct SharedSettings<K, V>(PhantomData<fn() -> (K, V)>);

impl<K, V> SharedSettings<K, V> {
    pub(super) fn new() -> Self {
        Self(PhantomData)
    }

    pub(super) fn build(
        self,
        _: &str,
        _: Option<Quota>,
    ) -> Result<Option<SharedCache<K, V>>, ConfigError> {
        Ok(None)
    }
}

pub(super) struct SharedCache<K, V>(Infallible, SharedSettings<K, V>);

impl<K, V> SharedCache<K, V> {
    pub(super) fn version(&self, _: &K) -> Version {
        match self.0 {}
    }

    pub(super) fn is_current(&self, _: Version) -> bool {
        match self.0 {}
    }

    pub(super) fn is_followed_since(&self, _: Version) -> bool {
        match self.0 {}
    }

    pub(super) async fn charge_load(&self, _: Duration) -> Result<Option<Decision>, CacheError> {
        match self.0 {}
    }

    pub(super) async fn change(&self, _: &K, _: Option<(&V, Lifetimes)>) -> Result<(), CacheError> {
        match self.0 {}
    }

    pub(super) async fn load<T>(&self, _: impl Sized, _: impl Sized, _: impl Sized) -> T {
        match self.0 {}
    }
}
