//! Crowds and abusers against a whole gate, in seeded simulation on Tokio's paused clock.

mod fairness;
mod outages;
mod simulation;
