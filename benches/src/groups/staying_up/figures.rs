//! Turns a run's samples into its figures.

use std::ops::Range;
use std::time::Duration;

use super::client::Outcome;
use super::load::{Class, Sample};

/// Control is judged on each stretch of arrivals of this length.
const WINDOW: Duration = Duration::from_millis(100);
const CONTROLLED_P99: Duration = Duration::from_millis(100);
/// The generator has fallen behind if it starts over 1% of its requests later than this.
const TOLERATED_DELAY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default)]
pub(super) struct Figures {
    /// The answers in time, as a share of the capacity.
    pub(super) goodput: f64,
    pub(super) all: Tally,
    pub(super) crowd: Tally,
    pub(super) high_priority: Tally,
    /// The crowd's p99 with no abuser, in the scenarios that have one.
    pub(super) unloaded: Option<Duration>,
    /// The time from which every window has answers with a low p99, if the last one has.
    pub(super) in_control: Option<Duration>,
    /// The p99 of the generator's delays, if they are too long.
    pub(super) behind: Option<Duration>,
    pub(super) unsent: usize,
}

impl Figures {
    /// `capacity` is in answers a second. Only `in_control` looks at arrivals before `measured`.
    pub(super) fn new(samples: &[Sample], measured: &Range<Duration>, capacity: f64) -> Self {
        let counted = || arrived_in(samples, measured.clone());
        let class = |class| Tally::new(counted().filter(|sample| sample.class == class));
        let all = Tally::new(counted());
        let delay = p99(counted().map(|sample| sample.delay).collect());
        Self {
            goodput: all.answered as f64 / (measured.end - measured.start).as_secs_f64() / capacity,
            all,
            crowd: class(Class::Crowd),
            high_priority: class(Class::HighPriority),
            unloaded: None,
            in_control: in_control(samples, measured.end),
            behind: delay.filter(|delay| *delay > TOLERATED_DELAY),
            unsent: counted().filter(|sample| sample.outcome == Outcome::Unsent).count(),
        }
    }

    /// The crowd's p99 over its unloaded one.
    pub(super) fn slowdown(&self) -> Option<f64> {
        Some(self.crowd.p99?.div_duration_f64(self.unloaded?))
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    sent: usize,
    answered: usize,
    shed: usize,
    /// The p99 of the answered requests, if there are any.
    pub(super) p99: Option<Duration>,
}

impl Tally {
    pub(super) fn new<'a>(samples: impl Iterator<Item = &'a Sample>) -> Self {
        let (mut sent, mut shed, mut latencies) = (0, 0, Vec::new());
        for sample in samples {
            sent += 1;
            match sample.outcome {
                Outcome::Answered => latencies.push(sample.latency),
                Outcome::Shed => shed += 1,
                Outcome::Lost | Outcome::Unsent => {}
            }
        }
        Self { sent, answered: latencies.len(), shed, p99: p99(latencies) }
    }

    pub(super) fn answered_share(&self) -> Option<f64> {
        self.share(self.answered)
    }

    pub(super) fn shed_share(&self) -> Option<f64> {
        self.share(self.shed)
    }

    pub(super) fn p99_within(&self, limit: Duration) -> bool {
        self.p99.is_some_and(|p99| p99 <= limit)
    }

    fn share(&self, count: usize) -> Option<f64> {
        (self.sent > 0).then(|| count as f64 / self.sent as f64)
    }
}

fn arrived_in(samples: &[Sample], span: Range<Duration>) -> impl Iterator<Item = &Sample> {
    samples.iter().filter(move |sample| span.contains(&sample.arrival))
}

fn in_control(samples: &[Sample], end: Duration) -> Option<Duration> {
    let windows = (end.as_millis() / WINDOW.as_millis()) as u32;
    let controlled = |start: &Duration| {
        Tally::new(arrived_in(samples, *start..*start + WINDOW)).p99_within(CONTROLLED_P99)
    };
    (0..windows).rev().map(|index| WINDOW * index).take_while(controlled).last()
}

fn p99(mut times: Vec<Duration>) -> Option<Duration> {
    let index = (times.len() * 99).div_ceil(100).checked_sub(1)?;
    Some(*times.select_nth_unstable(index).1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    fn sample(arrival: u64, latency: u64, outcome: Outcome) -> Sample {
        let (arrival, latency) = (ms(arrival), ms(latency));
        Sample { class: Class::Crowd, arrival, delay: ms(0), latency, outcome }
    }

    #[test]
    fn only_answers_to_measured_arrivals_count_for_goodput_and_p99() {
        let samples = [
            sample(500, 900, Outcome::Answered),
            sample(1000, 30, Outcome::Answered),
            sample(1100, 20, Outcome::Answered),
            sample(1200, 400, Outcome::Shed),
            sample(1300, 1000, Outcome::Lost),
        ];
        let figures = Figures::new(&samples, &(ms(1000)..ms(3000)), 2.0);
        assert_eq!((figures.goodput, figures.all.p99), (0.5, Some(ms(30))));
        assert_eq!(figures.all.shed_share(), Some(0.25));
        assert_eq!(figures.high_priority.answered_share(), None);
    }

    #[test]
    fn control_starts_after_the_last_window_that_is_slow_or_unanswered() {
        let samples = [(50, 5), (150, 101), (250, 100), (350, 5)]
            .map(|(arrival, latency)| sample(arrival, latency, Outcome::Answered));
        assert_eq!(in_control(&samples, ms(400)), Some(ms(200)));
        assert_eq!(in_control(&samples, ms(500)), None);
    }
}
