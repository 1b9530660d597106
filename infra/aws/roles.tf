locals {
  account = "arn:${data.aws_partition.this.partition}:iam::${data.aws_caller_identity.this.account_id}:root"

  # An IAM name is limited to 64 characters.
  agent_names = {
    for system, name in { for system in var.systems : system => "${var.name}-agent-${system}" } :
    system => length(name) <= 64 ? name : "${substr(name, 0, 55)}-${substr(sha256(name), 0, 8)}"
  }
}

resource "aws_iam_role" "administrator" {
  name                 = "${var.name}-administrator"
  max_session_duration = 12 * 3600
  tags                 = var.tags

  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = ["sts:AssumeRole"]
      Principal = { AWS = coalescelist(var.administrator_principals, [local.account]) }
    }]
  })
}

resource "aws_iam_role_policy" "administrator" {
  name   = "repository"
  role   = aws_iam_role.administrator.id
  policy = jsonencode({ Version = "2012-10-17", Statement = local.statements.administrator })
}

# It may only assume its system's role. Its access key is made by hand, and so stays out of the state.
resource "aws_iam_user" "agent" {
  for_each = setsubtract(var.systems, keys(var.agent_principals))

  name = local.agent_names[each.key]
  tags = var.tags
  # Removing a system revokes that key.
  force_destroy = true
}

resource "aws_iam_role" "agent" {
  for_each = var.systems

  name = local.agent_names[each.key]
  tags = var.tags

  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect = "Allow"
      Action = ["sts:AssumeRole"]
      Principal = {
        AWS = contains(keys(var.agent_principals), each.key) ? var.agent_principals[each.key] : [aws_iam_user.agent[each.key].arn]
      }
    }]
  })
}

resource "aws_iam_role_policy" "agent" {
  for_each = var.systems

  name   = "repository"
  role   = aws_iam_role.agent[each.key].id
  policy = jsonencode({ Version = "2012-10-17", Statement = local.agent_statements[each.key] })
}
