//! Finds the slices that serve no Service. Hand-written ones may, since no controller checks them.

use crate::model::{Kind, Object, ObjectId, ObjectName};

/// What is wrong with an object, if it is a slice whose Service or port `find` does not know.
pub fn fault<'a>(
    id: &ObjectId,
    object: &Object,
    find: impl Fn(&ObjectId) -> Option<&'a Object>,
) -> Option<String> {
    let Object::EndpointSlice(slice) = object else { return None };
    let name = ObjectName { namespace: id.name.namespace.clone(), name: slice.service.clone() };
    let owner = ObjectId { kind: Kind::Service, name };
    let Some(Object::Service(service)) = find(&owner) else {
        return Some(format!(
            "{id} belongs to {owner}, which does not exist or has no clusterIP; check the slice's \
             namespace and its label kubernetes.io/service-name"
        ));
    };
    let stray = slice.ports.iter().find(|port| {
        !service.ports.iter().any(|it| it.name == port.name && it.protocol == port.protocol)
    })?;
    Some(format!(
        "{id} has the {} port {:?}, which {owner} lacks; give both the same name and protocol",
        stray.protocol, stray.name
    ))
}
