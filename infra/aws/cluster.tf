locals {
  # The chart's service accounts, by role.
  service_accounts = {
    jobs    = ["${var.name}-driver", "${var.name}-worker"]
    metrics = ["${var.name}-metrics"]
  }

  uses_oidc         = var.oidc_provider_arn != null
  uses_pod_identity = var.cluster_name != null && !local.uses_oidc
  issuer            = local.uses_oidc ? split(":oidc-provider/", var.oidc_provider_arn)[1] : ""

  trust = {
    for role, accounts in local.service_accounts : role => {
      oidc = {
        Effect    = "Allow"
        Action    = ["sts:AssumeRoleWithWebIdentity"]
        Principal = { Federated = var.oidc_provider_arn }
        Condition = {
          StringEquals = {
            "${local.issuer}:aud" = "sts.amazonaws.com"
            "${local.issuer}:sub" = formatlist("system:serviceaccount:${var.namespace}:%s", accounts)
          }
        }
      }
      pod_identity = {
        Effect    = "Allow"
        Action    = ["sts:AssumeRole", "sts:TagSession"]
        Principal = { Service = "pods.eks.amazonaws.com" }
        Condition = {
          StringEquals = {
            "aws:RequestTag/eks-cluster-name"           = var.cluster_name
            "aws:RequestTag/kubernetes-namespace"       = var.namespace
            "aws:RequestTag/kubernetes-service-account" = accounts
          }
        }
      }
      no_cluster = {
        Effect    = "Allow"
        Action    = ["sts:AssumeRole"]
        Principal = { AWS = coalescelist(var.administrator_principals, [local.account]) }
      }
    }[local.uses_oidc ? "oidc" : local.uses_pod_identity ? "pod_identity" : "no_cluster"]
  }
}

resource "aws_iam_role" "pods" {
  for_each = local.service_accounts

  name               = "${var.name}-${each.key}"
  assume_role_policy = jsonencode({ Version = "2012-10-17", Statement = [local.trust[each.key]] })
  tags               = var.tags
}

resource "aws_iam_role_policy" "pods" {
  for_each = local.service_accounts

  name   = "repository"
  role   = aws_iam_role.pods[each.key].id
  policy = jsonencode({ Version = "2012-10-17", Statement = local.statements[each.key] })
}

resource "aws_eks_addon" "pod_identity" {
  count = local.uses_pod_identity && var.install_pod_identity_agent ? 1 : 0

  cluster_name = var.cluster_name
  addon_name   = "eks-pod-identity-agent"
  tags         = var.tags
  # Other workloads may have come to rely on it.
  preserve = true
}

resource "aws_eks_pod_identity_association" "this" {
  for_each = { for account, roles in transpose(local.service_accounts) : account => roles[0] if local.uses_pod_identity }

  cluster_name    = var.cluster_name
  namespace       = var.namespace
  service_account = each.key
  role_arn        = aws_iam_role.pods[each.value].arn
  tags            = var.tags
}

resource "aws_ecr_repository" "this" {
  count = var.create_image_repository ? 1 : 0

  name = var.name
  # Driver and executors must run the same code, whenever each pulls it.
  image_tag_mutability = "IMMUTABLE"
  tags                 = var.tags
}
