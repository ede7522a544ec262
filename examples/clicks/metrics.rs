//! How well predictions match what happened.

use crate::impressions::Impression;

pub struct Metrics {
    pub log_loss: f64,
    /// The chance that a click is ranked above an impression without one, with a tie as half. There is
    /// none unless both kinds occur.
    pub auc: Option<f64>,
}

impl Metrics {
    /// `logits` has the predicted log odds of each impression.
    pub fn new(logits: &[f32], impressions: &[Impression]) -> Self {
        let labels = impressions.iter().map(|each| each.clicked);
        let mut ranked = Vec::from_iter(logits.iter().copied().zip(labels));
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        let losses = ranked.iter().map(|&(logit, clicked)| {
            let against = f64::from(if clicked { -logit } else { logit });
            against.max(0.0) + (-against.abs()).exp().ln_1p()
        });
        let (mut clicks, mut others, mut wins) = (0.0, 0.0, 0.0);
        for tied in ranked.chunk_by(|a, b| a.0 == b.0) {
            let tied_clicks = tied.iter().filter(|(_, clicked)| *clicked).count() as f64;
            let tied_others = tied.len() as f64 - tied_clicks;
            wins += tied_clicks * (others + tied_others / 2.0);
            clicks += tied_clicks;
            others += tied_others;
        }
        Self {
            log_loss: losses.sum::<f64>() / ranked.len() as f64,
            auc: (clicks * others > 0.0).then(|| wins / (clicks * others)),
        }
    }
}
