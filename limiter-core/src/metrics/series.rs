//! One metric with its labels, under the 0.24 and the 0.25 facade at once.
//!
//! Each version of the facade has a recorder of its own, and exporters are split between them.
//! Neither version can remove a series, so one is registered only once it is in use.

use std::convert::identity;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;

use super::own;
use crate::values::time::{Clock, Moment};

/// How long a recorder's handle is used before it is fetched again. An exporter with an idle
/// timeout deletes a quiet series, and ignores the old handle from then on.
const HANDLE_LIFETIME: Duration = Duration::from_millis(50);

/// A metric's name and help text. `H` is the kind of its handles.
pub(crate) struct Metric<H> {
    name: &'static str,
    help: &'static str,
    kind: PhantomData<H>,
}

impl<H> Metric<H> {
    pub(super) const fn new(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: PhantomData }
    }

    /// The series of this metric that has `labels`.
    pub(crate) fn with(&self, labels: &Labels) -> Series<H> {
        let (name, help, labels) = (self.name, self.help, labels.clone());
        Series { name, help, labels, registration: ArcSwapOption::empty(), own: OnceLock::new() }
    }
}

/// Names and values. Values come from the configuration alone, so traffic cannot add a series.
#[derive(Debug, Default, Clone)]
pub(crate) struct Labels(Vec<(&'static str, Arc<str>)>);

impl Labels {
    pub(crate) const NONE: &Self = &Self(Vec::new());

    /// These labels and one more.
    pub(crate) fn and(&self, name: &'static str, value: impl Into<Arc<str>>) -> Self {
        Self(self.0.iter().cloned().chain([(name, value.into())]).collect())
    }
}

pub(crate) struct Series<H> {
    name: &'static str,
    help: &'static str,
    labels: Labels,
    registration: ArcSwapOption<Registration<H>>,
    /// The handles in the console's recorder, which never expire.
    own: OnceLock<H>,
}

struct Registration<H> {
    handles: H,
    recorders: Recorders,
    expires: Moment,
}

/// The address of each version's recorder; `None` where none is installed.
type Recorders = [Option<usize>; 2];

#[inline(always)]
fn recorders() -> Recorders {
    // The facade does not say whether it has a recorder. Its stand-in is a static of no size, and
    // an installed recorder of no size is a box, whose address is its alignment.
    #[inline(always)]
    fn address<R: ?Sized>(recorder: &R) -> Option<usize> {
        let address = std::ptr::from_ref(recorder).addr();
        (size_of_val(recorder) > 0 || address == align_of_val(recorder)).then_some(address)
    }
    [metrics_0_24::with_recorder(|r| address(r)), metrics::with_recorder(|r| address(r))]
}

/// Whether any recorder is installed. A caller with several updates can skip them all at once.
#[inline(always)]
pub(crate) fn is_recorded() -> bool {
    own::is_on() || recorders() != [None; 2]
}

impl<H: Handles> Series<H> {
    /// Shows the series before its first value, so that a query can see it rise from zero.
    pub(crate) fn announce(&self) {
        self.update(|_| {});
    }

    #[inline(always)]
    fn update(&self, change: impl Fn(&H)) {
        if own::is_on() {
            change(self.own.get_or_init(|| H::register_own(self.name, self.help, &self.labels)));
        }
        if recorders() != [None; 2] {
            self.update_recorded(change);
        }
    }

    #[inline(never)]
    fn update_recorded(&self, change: impl FnOnce(&H)) {
        let (recorders, now) = (recorders(), Clock::system().now());
        match &*self.registration.load() {
            Some(known) if known.recorders == recorders && now < known.expires => {
                change(&known.handles);
            }
            _ => {
                let handles = H::register(self.name, self.help, &self.labels);
                change(&handles);
                let expires = now + HANDLE_LIFETIME;
                self.registration.store(Some(Registration { handles, recorders, expires }.into()));
            }
        }
    }
}

impl<H> fmt::Debug for Series<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple(self.name).field(&self.labels).finish()
    }
}

/// A series's handle in each version of the facade.
pub(crate) trait Handles {
    fn register(name: &'static str, help: &'static str, labels: &Labels) -> Self;

    /// Handles that feed only the console's recorder.
    fn register_own(name: &'static str, help: &'static str, labels: &Labels) -> Self;
}

macro_rules! kinds {
    ($($series:ident $handles:ident $describe:ident $register:ident $update:ident($value:ty) $own:path;)+) => {$(
        pub(crate) type $series = Series<$handles>;

        pub(crate) struct $handles(metrics_0_24::$series, metrics::$series);

        impl Handles for $handles {
            fn register(name: &'static str, help: &'static str, labels: &Labels) -> Self {
                metrics_0_24::$describe!(name, help);
                metrics::$describe!(name, help);
                Self(metrics_0_24::$register!(name, &labels.0), metrics::$register!(name, &labels.0))
            }

            fn register_own(name: &'static str, help: &'static str, labels: &Labels) -> Self {
                metrics::with_local_recorder(own::recorder(), || {
                    metrics::$describe!(name, help);
                    Self(metrics_0_24::$series::noop(), $own(metrics::$register!(name, &labels.0)))
                })
            }
        }

        impl $series {
            #[inline(always)]
            pub(crate) fn $update(&self, value: $value) {
                self.update(|$handles(older, newer)| {
                    older.$update(value);
                    newer.$update(value);
                });
            }
        }
    )+};
}

kinds! {
    Counter CounterHandles describe_counter counter increment(u64) own::buffered;
    Gauge GaugeHandles describe_gauge gauge set(f64) identity;
    Histogram HistogramHandles describe_histogram histogram record(Duration) identity;
}
