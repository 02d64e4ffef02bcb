//! The API server, as the administrator.

use std::{mem, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use http::{Method, Request, StatusCode, header::CONTENT_TYPE};
use http_body_util::BodyExt;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::Value;
use tokio::time::timeout;

use super::objects::NAME;
use crate::printable::Printable;

const PATIENCE: Duration = Duration::from_secs(70);

pub struct Api {
    client: Client,
    pub url: String,
}

impl Api {
    pub async fn connect(kubeconfig: Option<&Path>) -> Result<Self> {
        let config = async {
            let file = kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await
        };
        let config = config.await.context("no cluster: pass --kubeconfig, or set KUBECONFIG")?;
        let url = config.cluster_url.to_string();
        Ok(Self { client: config.try_into().context("cannot set up the API client")?, url })
    }

    /// `null` if there is no such object.
    pub async fn get(&self, path: &str) -> Result<Value> {
        self.send(Method::GET, path, None).await
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        items(self.get(path).await?).with_context(|| {
            format!("{} sent no list for {path}; check that it is an API server", self.url)
        })
    }

    pub async fn create(&self, collection: &str, object: &Value) -> Result<Value> {
        self.send(Method::POST, collection, Some(object)).await
    }

    /// Creates or updates. Fields that others added stay.
    pub async fn apply(&self, path: &str, object: &Value) -> Result<()> {
        let path = format!("{path}?fieldManager={NAME}&force=true");
        self.send(Method::PATCH, &path, Some(object)).await.map(drop)
    }

    /// Returns whether there was something to delete.
    pub async fn delete(&self, path: &str) -> Result<bool> {
        Ok(!self.send(Method::DELETE, path, None).await?.is_null())
    }

    async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let exchange = async {
            let format = if method == Method::PATCH { "apply-patch+yaml" } else { "json" };
            let request = Request::builder()
                .method(&method)
                .uri(path)
                .header(CONTENT_TYPE, format!("application/{format}"))
                .body(body.map(Value::to_string).unwrap_or_default().into_bytes().into())?;
            let (head, answer) = self.client.send(request).await?.into_parts();
            let answer = serde_json::from_slice::<Value>(&answer.collect().await?.to_bytes());
            match head.status {
                StatusCode::NOT_FOUND if body.is_none() => Ok(Value::Null),
                status if status.is_success() => Ok(answer?),
                status => {
                    let answer = answer.unwrap_or_default();
                    bail!("{status}: {}", Printable(answer["message"].as_str().unwrap_or_default()))
                }
            }
        };
        let outcome = timeout(PATIENCE, exchange).await.unwrap_or(Err(anyhow!("no answer")));
        outcome.with_context(|| format!("{method} {}{path} failed", self.url.trim_end_matches('/')))
    }
}

fn items(mut list: Value) -> Option<Vec<Value>> {
    list.get_mut("items")?.as_array_mut().map(mem::take)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_list_has_items() {
        assert_eq!(items(json!({ "items": [1] })), Some(vec![json!(1)]));
        for answer in [json!(null), json!("ok"), json!([]), json!({ "items": 1 })] {
            assert_eq!(items(answer), None);
        }
    }
}
