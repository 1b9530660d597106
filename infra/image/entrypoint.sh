#!/bin/bash
# Spark starts an executor with the one argument "executor", and describes it in variables.
# Any other arguments are a command to run.
set -euo pipefail

if [[ ${1-} != executor ]]; then
  exec "$@"
fi

# Spark reads its secret from a file only under a k8s master, and passes no master to executors.
java_options=(-Dspark.master=k8s://driver)
for ((index = 0; ; index++)); do
  variable=SPARK_JAVA_OPT_$index
  [[ -v $variable ]] || break
  java_options+=("${!variable}")
done

# For decom.sh. Java keeps this process id.
echo $$ >"${TMPDIR:-/tmp}/executor.pid"

exec "$JAVA_HOME/bin/java" "${java_options[@]}" "-Xmx$SPARK_EXECUTOR_MEMORY" \
  -cp "$SPARK_HOME/jars/*${SPARK_CLASSPATH:+:$SPARK_CLASSPATH}" \
  org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \
  --driver-url "$SPARK_DRIVER_URL" \
  --app-id "$SPARK_APPLICATION_ID" \
  --executor-id "$SPARK_EXECUTOR_ID" \
  --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID" \
  --cores "$SPARK_EXECUTOR_CORES" \
  --hostname "$SPARK_EXECUTOR_POD_IP" \
  --podName "$SPARK_EXECUTOR_POD_NAME"
