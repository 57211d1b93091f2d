//! The steps "reserve" and "wait": a request's charges, and its turns in the leaky buckets that delay it.

use futures_util::future::try_join_all;
use smallvec::SmallVec;

use super::claim::{Claim, Denial, Tightest};
use crate::algorithms::fair::CallerId;
use crate::algorithms::turns::TurnClass;
use crate::limit::{Appeal, Charge, Charges};
use crate::values::decision::Decision;
use crate::values::on_cancel::OnCancel;
use crate::values::refusal::{Reason, Refusal};

/// A request's claims, and a charge for each in the same order.
#[derive(Default)]
pub(super) struct Claims<'r> {
    pub(super) claims: SmallVec<[Claim<'r>; 2]>,
    pub(super) charges: Charges,
    /// The claims that have been taken out of the lists above, to wait for a turn.
    queued: Vec<SetAside<'r>>,
}

/// On whose behalf, and how, claims are reserved.
pub(super) struct Asker {
    pub(super) caller: CallerId,
    /// Whether the other charges stand when Redis is unreachable and one of its limits refuses for that.
    pub(super) despite_outage: bool,
    /// False if further claims of the request follow, which may still refuse it.
    pub(super) is_last: bool,
}

/// The outcome of charges that have been made, and can still be given back.
#[derive(Clone, Copy)]
pub(super) struct Reserved<'r> {
    pub(super) tightest: Option<Tightest<'r>>,
    /// Whether Redis was unreachable, so that the request gets its degraded answer.
    pub(super) outage: bool,
}

struct SetAside<'r> {
    claim: Claim<'r>,
    charge: Charge,
    /// Set if the bucket has refused the charge, and its line has a turn all the same.
    appealed: Option<TurnClass>,
}

impl<'r> Claims<'r> {
    /// Makes all charges or none, and waits for their turns. `tightest` is from earlier claims.
    #[inline]
    pub(super) async fn reserve(
        &mut self,
        Asker { caller, despite_outage, is_last }: Asker,
        mut tightest: Option<Tightest<'r>>,
    ) -> Result<Reserved<'r>, Denial<'r>> {
        let mut is_over_share = false;
        let outage = loop {
            let outage = self.charges.reserve(despite_outage).await.is_err();
            if !self.charges.is_refused() {
                break outage;
            }
            // Each appeal that is granted takes a claim out, so this ends.
            if let Err(denied) = self.appeal(caller) {
                is_over_share = matches!(denied, Appeal::Denied { is_over_share: true });
                self.charges.start_bans();
                break outage;
            }
        };
        let taken = !self.charges.is_refused() && (!outage || despite_outage);
        // A request that waits may still lose its turn, so it is counted afterwards.
        let waits = taken && self.must_wait();
        for (claim, decision) in self.claims.iter().zip(self.charges.decisions()) {
            let Some(decision) = decision else { continue };
            if !waits {
                claim.count(decision.is_allowed(), taken && is_last);
            }
            tightest = Some(Tightest::of(tightest, claim, decision));
        }
        if let Some(refusal) = tightest.and_then(Tightest::refusal) {
            return Err(Denial { tightest, ..refusal.over_share(is_over_share).into() });
        }
        if !taken {
            return Err(Refusal::store_unavailable().into());
        }

        if waits {
            tightest = Box::pin(self.wait(caller, tightest)).await?;
            let claims = self.claims.iter().zip(self.charges.decisions());
            claims.filter(|(_, own)| own.is_some()).for_each(|(own, _)| own.count(true, is_last));
        }
        Ok(Reserved { tightest, outage })
    }

    /// After a refusal: if it came only from leaky buckets whose lines each have a turn for the caller,
    /// sets those claims aside, so that the rest can be reserved again.
    #[cold]
    fn appeal(&mut self, caller: CallerId) -> Result<(), Appeal> {
        let mut granted = Vec::new();
        for (at, (claim, charge)) in self.claims.iter().zip(self.charges.iter_mut()).enumerate() {
            if charge.is_refused() {
                match claim.limit.turns.appeal(charge, caller) {
                    Appeal::Granted(class) => granted.push((at, class)),
                    denied => return Err(denied),
                }
            }
        }
        granted.into_iter().rev().for_each(|(at, class)| self.set_aside(at, Some(class)));
        Ok(())
    }

    fn set_aside(&mut self, at: usize, appealed: Option<TurnClass>) {
        let (claim, charge) = (self.claims.remove(at), self.charges.remove(at));
        self.queued.push(SetAside { claim, charge, appealed });
    }

    /// Whether a request whose charges have been made must wait.
    #[inline]
    fn must_wait(&mut self) -> bool {
        !self.queued.is_empty() || self.charges.iter_mut().any(|charge| charge.delay().is_some())
    }

    /// Waits for every turn, and returns the tightest limit. Dropping the future frees the turns.
    async fn wait(
        &mut self,
        caller: CallerId,
        mut tightest: Option<Tightest<'r>>,
    ) -> Result<Option<Tightest<'r>>, Denial<'r>> {
        while let Some(at) = { self.charges.iter_mut().position(|own| own.delay().is_some()) } {
            self.set_aside(at, None);
        }
        let turns = self.queued.drain(..).map(|SetAside { claim, charge, appealed }| {
            let decision = charge.decision();
            let waiting = claim.limit.turns.join(charge, caller, appealed);
            async move {
                // The limit has allowed a request that leaves, and its client must show among the top keys.
                let leaves = OnCancel::new(|| claim.count(true, true));
                let turn = match waiting {
                    Some(waiting) => waiting.turn().await,
                    None => None,
                };
                leaves.disarm();
                if turn.is_none() {
                    claim.count(false, false);
                }
                turn.map(|turn| (claim, turn, appealed))
                    .ok_or_else(|| displaced(&claim, decision, caller))
            }
        });
        for (claim, charge, appealed) in try_join_all(turns).await? {
            if let (Some(_), Some(decision)) = (appealed, charge.decision()) {
                tightest = Some(Tightest::of(tightest, &claim, decision));
            }
            self.claims.push(claim);
            self.charges.push(charge);
        }
        Ok(tightest)
    }
}

/// The denial of a request that has lost its turn. `decision` is what its bucket had said.
fn displaced<'r>(claim: &Claim<'r>, decision: Option<Decision>, caller: CallerId) -> Denial<'r> {
    let decision = decision.unwrap_or(Decision::UNLIMITED).into_refusal(Refusal::SOON);
    let tightest = Tightest::of(None, claim, decision);
    let refusal = Refusal::new(Reason::RateLimited).by(claim.limit.name());
    let refusal = refusal.with_limit_status(claim.limit.status);
    let refusal = refusal.retry_in(decision.retry_after()).over_share(caller != CallerId::UNNAMED);
    Denial { tightest: Some(tightest), ..refusal.into() }
}
