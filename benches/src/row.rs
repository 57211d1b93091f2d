//! One comparison and its result.

/// The contender's name that marks our side.
pub(crate) const OURS: &str = "ours";
/// The name of the same work without any limiter, which is never the best peer.
pub(crate) const BARE: &str = "no limiter";

/// One kind of work that we and the peers all do.
pub(crate) struct Row {
    /// Starts with the group's name, so that one filter selects either.
    pub(crate) name: String,
    pub(crate) unit: Unit,
    pub(crate) target: Target,
    /// The geometric mean that this row's ratio is part of.
    pub(crate) mean: Option<Mean>,
    measure: Box<dyn Fn() -> Vec<Score>>,
}

impl Row {
    /// `measure` also does the set-up, so a row that is filtered out costs nothing.
    pub(crate) fn new(
        name: impl Into<String>,
        unit: Unit,
        target: Target,
        measure: impl Fn() -> Vec<Score> + 'static,
    ) -> Self {
        Self { name: name.into(), unit, target, mean: None, measure: Box::new(measure) }
    }

    pub(crate) fn measure(&self) -> Outcome {
        let (mut ours, mut peers): (Vec<_>, Vec<_>) =
            (self.measure)().into_iter().partition(|score| score.name == OURS);
        peers.sort_by(|a, b| {
            (a.name == BARE).cmp(&(b.name == BARE)).then(a.value.total_cmp(&b.value))
        });
        Outcome { ours: ours.pop().expect("a row has our side"), peers }
    }
}

/// What a row measures. Less is always better.
#[derive(Clone, Copy)]
pub(crate) enum Unit {
    Nanoseconds,
    Bytes,
    Allocations,
    Requests,
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// The row shows whether the results carry over to work that nothing was tuned on.
    None,
    /// At least this many times better than the best peer.
    Ratio(f64),
    /// At most this much, in the row's unit.
    AtMost(f64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mean(pub(crate) &'static str);

pub(crate) struct Score {
    pub(crate) name: String,
    pub(crate) value: f64,
    pub(crate) redis: Option<RedisCost>,
}

impl Score {
    pub(crate) fn new(name: &str, value: f64) -> Self {
        Self { name: name.to_owned(), value, redis: None }
    }
}

/// What a contender's decisions cost Redis.
#[derive(Clone, Copy)]
pub(crate) struct RedisCost {
    /// Nanoseconds per decision.
    pub(crate) cpu: f64,
    /// The share of decisions that went to Redis, from 0 to 1.
    pub(crate) reached: f64,
}

pub(crate) struct Outcome {
    pub(crate) ours: Score,
    /// The best comes first.
    pub(crate) peers: Vec<Score>,
}

impl Outcome {
    /// How many times better we are than `peer`. There is no ratio to nothing.
    pub(crate) fn ratio(&self, peer: &Score) -> Option<f64> {
        (self.ours.value > 0.0).then(|| peer.value / self.ours.value)
    }
}
