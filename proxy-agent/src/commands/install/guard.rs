//! While new nodes get no kube-proxy, the API server refuses to narrow the agent to fewer nodes.
//! A sync of an earlier revision would do that, and leave each new node without a proxy.

use anyhow::{Context, Result};
use k8s_openapi::api::{
    admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
    rbac::v1::ClusterRoleBinding,
};
use kube::Resource;
use serde_json::{from_value, json};

use super::{
    api::Api,
    objects::{NAME, global},
    placement::LABEL,
};

pub async fn apply(api: &Api) -> Result<()> {
    // The guard goes with the agent's own objects, whatever tool deletes those.
    let (binding, mut metadata) = (api.global::<ClusterRoleBinding>().get(NAME).await?, global());
    metadata.owner_references = binding.and_then(|it| it.owner_ref(&())).map(|it| vec![it]);
    let terms = "object.spec.template.spec.?affinity.?nodeAffinity\
                 .?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms";
    let needs_label = format!(
        "term.?matchExpressions.orValue([]).exists(it, it.key == '{LABEL}' && it.operator == 'In')"
    );
    let both = |field, empty| {
        ["object", "oldObject"]
            .map(|it| format!("{it}.spec.template.spec.?{field}.orValue({empty})"))
    };
    let [new, old] = both("nodeSelector", "{}");
    let selects_as_many = format!("{new}.all(key, key in {old} && {old}[key] == {new}[key])");
    let [new, old] = both("tolerations", "[]");
    let tolerates_as_much = format!(
        "({old}.all(it, it in {new}) || {new}.exists(it, !has(it.key) && !has(it.effect)))"
    );
    let policy = json!({
        "matchConstraints": { "resourceRules": [{
            "apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"],
            "resources": ["daemonsets"], "resourceNames": [NAME],
        }] },
        "validations": [{
            "expression": format!("!{terms}.hasValue() || {terms}.value().exists(term, !{needs_label})"),
            "message": "new nodes would have no proxy, since they get no kube-proxy; keep \
                        migratedNodesOnly false, or run `proxy-agent migrate --back` first",
        }, {
            "expression": format!("oldObject == null || ({selects_as_many} && {tolerates_as_much})"),
            "message": "some nodes would have no proxy, since they get no kube-proxy; keep the \
                        nodeSelector and the tolerations, or run `proxy-agent migrate --back` first",
        }],
    });
    let policy: ValidatingAdmissionPolicy =
        from_value(json!({ "metadata": metadata, "spec": policy }))?;
    let binding = json!({ "policyName": NAME, "validationActions": ["Deny"] });
    let binding: ValidatingAdmissionPolicyBinding =
        from_value(json!({ "metadata": metadata, "spec": binding }))?;
    let applied = async {
        api.global().apply(&policy).await?;
        api.global().apply(&binding).await
    };
    applied.await.context("cannot guard the agent's DaemonSet, so new nodes still get kube-proxy")
}

pub async fn delete(api: &Api) -> Result<()> {
    api.global::<ValidatingAdmissionPolicyBinding>().delete(NAME).await?;
    api.global::<ValidatingAdmissionPolicy>().delete(NAME).await.map(drop)
}
