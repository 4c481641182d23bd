# shellcheck shell=bash
# shellcheck disable=SC2154 # repo and cache are of tests/lab/common.sh
# What the demos with PostgreSQL share. They run on the built-in cluster.

# build_and_become_root SCRIPT SETUP-GROUPS [built]: builds as the user, so that root owns nothing in the checkout or the cache.
build_and_become_root() {
  if [[ $# == 2 ]]; then
    [[ $(uname) == Linux ]] || die "this demo uses the built-in cluster, which runs only on Linux"
    # shellcheck disable=SC2086 # one group a word
    tests/lab/setup cluster image postgres $2
    progress "Building the driver, its image and the plugin" make image plugin
    [[ $EUID == 0 ]] || exec sudo env "PATH=$PATH:/usr/sbin:/sbin" "XDG_CACHE_HOME=${cache%/*}" "$1" built
  elif [[ $3 != built ]]; then
    usage
  fi
  unset LAB_DIR
  PATH=$repo/bin:$PATH
}

kubectl() { tests/lab/cluster run kubectl "$@"; }
sql() { kubectl exec db-0 -- psql --no-psqlrc --tuples-only --no-align --command "$1" </dev/null; }
db_ready() { [[ $(field statefulset/db .status.readyReplicas) == 1 ]]; }
sales() { sql 'select count(*) from pgbench_history'; }
has_sales() { (($(sales) >= $1)); }

install_driver() {
  tests/lab/cluster load bin/image.tar "$cache/images/postgres/postgres.tar"
  kubectl apply --filename deploy/install.yaml
  kubectl rollout status --namespace localpath-system daemonset/localpath-csi-node --timeout 5m
}

start_selling() {
  progress "   Making 500,000 accounts" kubectl exec db-0 -- pgbench --initialize --scale 5 --quiet
  kubectl exec db-0 -- sh -c 'pgbench --client 4 --rate 200 --time 3600 >/dev/null 2>&1 &' </dev/null
  await "Waiting for 1,000 sales" has_sales 1000
}

# check_books SALES: there are at least so many, and the tables agree.
check_books() {
  show kubectl exec db-0 -- psql --command "select count(*) as sales, sum(delta) as sold,
       (select sum(abalance) from pgbench_accounts) as booked from pgbench_history"
  show kubectl exec db-0 -- pg_amcheck --install-missing --heapallindexed
  has_sales "$1" || die "there are $(sales) sales, and $1 were made before the copy"
  [[ $(sql 'select sum(delta) = (select sum(abalance) from pgbench_accounts) from pgbench_history') == t ]] ||
    die "the books do not balance"
}
