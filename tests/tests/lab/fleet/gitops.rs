//! The chart as a GitOps controller applies it: rendered, and synced again at any time.

use tests::{eventually, stand_ins::PULL_SECRET};

use super::{Fleet, Has};

fn sync(migrated_nodes_only: bool) -> String {
    format!(
        "helm template --no-hooks '{}/../deploy/chart' --set apiServer=https://192.0.2.1 \
           --set namespace=net,imagePullSecrets[0].name={PULL_SECRET} \
           --set migratedNodesOnly={migrated_nodes_only} |
         kubectl apply --server-side --force-conflicts --field-manager=argocd --filename=-",
        env!("CARGO_MANIFEST_DIR")
    )
}

#[test]
fn no_order_of_syncs_leaves_a_new_node_without_a_proxy() {
    Fleet::run(2, |fleet| {
        fleet.succeed(&format!("kubectl create namespace net; {}", sync(true)));
        fleet.assert_refused("proxy-agent migrate", "set migratedNodesOnly to false");
        fleet.wait_for(|_| Has::Agent);
        fleet.succeed(&sync(true));
        fleet.newcomer_gets("first", Has::KubeProxy);

        fleet.succeed(&format!("{}; proxy-agent migrate", sync(false)));
        fleet.wait_for(|_| Has::Agent);
        eventually("the guard to be in force", || {
            fleet.attempt(&format!("{} --dry-run=server", sync(true))).err().ok_or("it is not")
        });
        fleet.assert_refused(&sync(true), "new nodes would have no proxy");
        for narrower in
            ["nodeSelector.pool=canary", "tolerations[0].key=a,tolerations[0].operator=Exists"]
        {
            let sync = sync(false).replace("--no-hooks", &format!("--no-hooks --set {narrower}"));
            fleet.assert_refused(&sync, "some nodes would have no proxy");
        }
        fleet.succeed(&sync(false));
        fleet.newcomer_gets("second", Has::Agent);

        assert!(fleet.succeed("proxy-agent migrate --back").contains("migratedNodesOnly to true"));
        eventually("the guard to be lifted", || fleet.attempt(&sync(true)));
        fleet.newcomer_gets("third", Has::KubeProxy);
        fleet.wait_for(|_| Has::KubeProxy);
    });
}
