locals {
  repository = trimsuffix("s3://${aws_s3_bucket.this.bucket}/${var.prefix}", "/")
}

output "repository" {
  description = "For --repository."
  value       = local.repository
}

output "image_repository" {
  description = "Where to push the image."
  value       = one(aws_ecr_repository.this[*].repository_url)
}

output "administrator_role" {
  description = "For init, key, forget, hold, repair, and restoring any system."
  value       = aws_iam_role.administrator.arn
}

output "jobs_role" {
  description = "For dedup, finalize, gc and check."
  value       = aws_iam_role.pods["jobs"].arn
}

output "agents" {
  description = "By system: its role, and the user (if any) whose access key is installed on that system."
  value = {
    for system, role in aws_iam_role.agent : system => { role = role.arn, user = try(aws_iam_user.agent[system].name, null) }
  }
}

output "helm_values" {
  description = "For `helm install --values`."
  value = yamlencode({
    fullnameOverride = var.name
    repository       = local.repository
    image            = { for each in aws_ecr_repository.this : "repository" => each.repository_url }
    env = [
      { name = "AWS_REGION", value = data.aws_region.this.region },
      { name = "AWS_STS_REGIONAL_ENDPOINTS", value = "regional" },
      # A pod without its role must fail, not fall back on the node's.
      { name = "AWS_EC2_METADATA_DISABLED", value = "true" },
    ]
    executors = { spot = var.spot_nodes == null ? "any" : "eks" }
    serviceAccounts = {
      for name, role in aws_iam_role.pods :
      name => { annotations = local.uses_oidc ? { "eks.amazonaws.com/role-arn" = role.arn } : {} }
    }
  })
}
