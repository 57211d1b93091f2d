//! The calls on a key in Redis that charge nothing: peeks and resets.

use super::charge::{RemoteCharge, Source};
use crate::algorithms::demand::Reading;
use crate::store::redis::{OnOutage, Op, Step, Steps, StoredKey};
use crate::values::store_error::StoreError;

impl RemoteCharge {
    /// For a request that another limit has refused: learns whether this one would too, and for how
    /// long. It asks Redis only now and then, and otherwise goes by what this replica knows.
    pub(in crate::limit) async fn predict_verdict(&mut self) {
        let now = self.now();
        if self.refuse_locally(now) {
            return;
        }
        let (redis, readings) = (&self.binding.redis, &self.limit.outbox.readings);
        let is_up = redis.is_up(self.stored_key().as_bytes());
        if is_up
            && readings.may_peek(self.share.digest, now)
            && let Ok(found) = self.ask(Op::Peek(self.demand)).await
        {
            self.record_answer(found, false, now);
        } else if self.on_outage == OnOutage::Local && is_up {
            let found = self.share.key().read(self.demand.as_ref(), self.share.state.clock.now());
            self.source = Source::Redis { found, taken: false, asked: None };
        } else if self.on_outage == OnOutage::Local {
            self.use_share().peek();
        }
        if self.shortfall() == 0 {
            self.forget_verdict();
        }
    }

    /// Reads the key without charging it.
    pub(in crate::limit) async fn peek(&mut self) -> Result<(), StoreError> {
        let found = self.ask(Op::Peek(self.demand)).await?;
        self.source = Source::Redis { found, taken: false, asked: None };
        Ok(())
    }

    /// Forgives all that the key has spent in Redis, and drops its leases and corrections.
    pub(in crate::limit) async fn reset(&self) -> Result<(), StoreError> {
        self.limit.leases.forget(self.share.digest);
        if self.quota().is_bucket() {
            // Other replicas' leases run out by themselves, and can give nothing back once they are unlisted.
            // This is a call of its own, as one with two keys fails while their slot is moving.
            let lists = self.binding.redis.stem("leases", &self.share.state.name);
            let list = Step { key: StoredKey::new(&lists, &self.key), ..self.step(Op::Reset) };
            self.binding.redis.send(Steps::from([list])).await?;
        }
        self.ask(Op::Reset).await?;
        self.limit.outbox.forget(self.share.digest);
        Ok(())
    }

    /// Runs `op` on the key in Redis, after the corrections that are waiting for that key.
    async fn ask(&self, op: Op) -> Result<Reading, StoreError> {
        self.send_corrections(self.now());
        let readings = self.binding.redis.send(Steps::from([self.step(op)])).await?;
        Ok(readings.first().copied().unwrap_or_default())
    }
}
