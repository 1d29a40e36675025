// JSON values in Web Storage. The browser may deny access, in which case the page works without persistence.

/**
 * Create a store for the value under `key` in `areaName` ("localStorage" or "sessionStorage").
 * `isAvailable` is false if `key` is null or an access has failed; `read` and `write` then do nothing.
 */
function createStore(areaName, key) {
  const store = {
    isAvailable: Boolean(key),
    read: () => tryOperation(() => JSON.parse(window[areaName].getItem(key))),
    write: (value) => tryOperation(() => window[areaName].setItem(key, JSON.stringify(value))),
  };

  /** Return the result of `operation`, or disable the store if it throws. */
  function tryOperation(operation) {
    try {
      if (store.isAvailable) return operation();
    } catch {
      store.isAvailable = false;
    }
  }

  return store;
}
