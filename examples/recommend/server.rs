//! Recommendations for one user, from whichever step is the newest.

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use tensorhold::embedding::{EmbeddingStore, StoreSnapshot};

use crate::model::Model;
use crate::ratings::{Ratings, id_of};

const SHOWN: usize = 5;
const BETWEEN_REQUESTS: Duration = Duration::from_millis(10);

pub struct Server<'a> {
    pub user: u64,
    name: &'a str,
    /// The items that the user has rated, in ascending order.
    rated: Vec<u64>,
    items: &'a HashMap<u64, String>,
}

impl<'a> Server<'a> {
    pub fn new(ratings: &'a Ratings, name: Option<&str>) -> Result<Self> {
        let first = ratings.all.first().context("there are no ratings")?;
        let user = name.map_or(first.user, |name| id_of(name.as_bytes()));
        let unknown = || format!("the user {:?} has no rating", name.unwrap_or_default());
        let name = ratings.users.get(&user).with_context(unknown)?;
        let theirs = ratings.all.iter().filter(|rating| rating.user == user);
        let mut rated = Vec::from_iter(theirs.map(|rating| rating.item));
        rated.sort_unstable();
        Ok(Self {
            user,
            name,
            rated,
            items: &ratings.items,
        })
    }

    pub fn unrated(&self) -> Vec<u64> {
        self.items
            .keys()
            .copied()
            .filter(|item| self.rated.binary_search(item).is_err())
            .collect()
    }

    /// The user's row and the items' rows are of one step, whatever training does meanwhile.
    pub fn recommend(&self, model: &Model, snapshot: &StoreSnapshot) -> Result<String> {
        self.choose(
            model,
            snapshot,
            &model.best(snapshot, self.user, &self.rated, SHOWN)?,
        )
    }

    /// Describes the best of some `candidates`.
    pub fn choose(
        &self,
        model: &Model,
        snapshot: &StoreSnapshot,
        candidates: &[u64],
    ) -> Result<String> {
        let predicted = model.predict(snapshot, self.user, candidates)?;
        let mut ranked = Vec::from_iter(predicted.into_iter().zip(candidates));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
        let best = ranked
            .iter()
            .take(SHOWN)
            .map(|(rating, item)| format!("{} ({rating:.1})", self.items[item].escape_debug()));
        let best = Vec::from_iter(best).join(", ");
        let best = if best.is_empty() {
            "no other item has been trained"
        } else {
            &best
        };
        Ok(format!(
            "for {} at step {}: {best}",
            self.name.escape_debug(),
            snapshot.step()
        ))
    }

    /// Shows recommendations on `bar` until `train` has ended, and counts them.
    pub fn serve_during<R>(
        &self,
        model: &Model,
        store: &EmbeddingStore,
        bar: &ProgressBar,
        train: impl FnOnce() -> Result<R>,
    ) -> Result<(R, usize)> {
        let (training, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let serving = scope.spawn(move || {
                let mut answers = 0;
                loop {
                    bar.set_message(self.recommend(model, &store.snapshot())?);
                    answers += 1;
                    if ended.recv_timeout(BETWEEN_REQUESTS) == Err(RecvTimeoutError::Disconnected) {
                        return Ok(answers);
                    }
                }
            });
            let trained = train();
            drop(training);
            let served: Result<_> = serving.join().expect("serving does not panic");
            Ok((trained?, served?))
        })
    }
}
