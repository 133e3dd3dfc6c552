//! Following an object that an operator works on.

use std::time::Duration;

use kube::ResourceExt;

use crate::{
    exit::{Code, Failure, Outcome},
    output::Progress,
    session::{Kind, Session},
    time,
};

const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct WaitOptions {
    /// How long to wait; 0 is no limit. The work goes on after that
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = time::duration)]
    timeout: Duration,
    /// Return as soon as the request is made
    #[arg(long, conflicts_with = "timeout")]
    pub no_wait: bool,
}

impl WaitOptions {
    /// `then` says what a person who stops waiting should know.
    pub async fn limit<T>(&self, then: &str, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        let message = format!("gave up waiting after {:?}. {then}", self.timeout);
        tokio::time::timeout(self.timeout, work).await.unwrap_or(Err(Failure { code: Code::TIMED_OUT, message }))
    }
}

/// Reads the object again and again until `look` gives a result. An outage of the API does not end the wait.
pub async fn until<K: Kind, T>(
    session: &Session,
    object: &K,
    progress: &mut Progress,
    mut look: impl FnMut(K, &mut Progress) -> Option<T>,
) -> Outcome<T> {
    let name = object.name_any();
    loop {
        match session.find::<K>(&name).await {
            Ok(Some(fresh)) if fresh.uid() == object.uid() => {
                if let Some(result) = look(fresh, progress) {
                    return Ok(result);
                }
            }
            Ok(_) => return Err(Failure::new(format!("{} {name:?} was deleted meanwhile", K::kind(&())))),
            Err(failure) => progress.step(&format!("Still trying: {failure}")),
        }
        tokio::time::sleep(POLL).await;
    }
}
