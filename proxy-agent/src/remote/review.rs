//! Asks the API server whose a token is.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, Client, api::PostParams};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until, timeout},
};

use super::{AUDIENCE, READER};

const PATIENCE: Duration = Duration::from_secs(10);
/// Anyone can send a token, and must not be able to load the API server with reviews.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(500);

pub struct Reviewer {
    reviews: Api<TokenReview>,
    user: String,
    /// When the next review may begin. The lock is held throughout one.
    next: Mutex<Instant>,
}

impl Reviewer {
    pub fn new(client: Client, namespace: &str) -> Self {
        let user = format!("system:serviceaccount:{namespace}:{READER}");
        Self { reviews: Api::all(client), user, next: Instant::now().into() }
    }

    pub async fn admits(&self, token: &str) -> Result<bool> {
        // The API server takes an empty token for an error of ours.
        if token.is_empty() {
            return Ok(false);
        }
        let mut next = self.next.lock().await;
        sleep_until(*next).await;
        // The pause is set first, since a client that hangs up ends this future.
        *next = Instant::now() + PAUSE_AFTER_REFUSAL;
        let spec =
            TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.into()) };
        let review = TokenReview { spec, ..TokenReview::default() };
        let answer = timeout(PATIENCE, self.reviews.create(&PostParams::default(), &review)).await;
        let status = answer?.context("cannot have the token reviewed")?.status.unwrap_or_default();
        let is_reader = status.authenticated == Some(true)
            && status.audiences.is_some_and(|all| all.iter().any(|it| it == AUDIENCE))
            && status.user.and_then(|user| user.username).as_ref() == Some(&self.user);
        if is_reader {
            *next = Instant::now();
        }
        Ok(is_reader)
    }
}
