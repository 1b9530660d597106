locals {
  node_groups   = var.spot_nodes == null ? 0 : 1
  node_policies = ["AmazonEKSWorkerNodePolicy", "AmazonEKS_CNI_Policy", "AmazonEC2ContainerRegistryPullOnly"]
}

data "aws_eks_cluster" "this" {
  count = local.node_groups

  name = var.cluster_name
}

resource "aws_iam_role" "nodes" {
  count = local.node_groups

  name = "${var.name}-nodes"
  tags = var.tags

  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = ["sts:AssumeRole"]
      Principal = { Service = "ec2.amazonaws.com" }
    }]
  })
}

resource "aws_iam_role_policy_attachment" "nodes" {
  for_each = toset(local.node_groups == 0 ? [] : local.node_policies)

  role       = aws_iam_role.nodes[0].name
  policy_arn = "arn:${data.aws_partition.this.partition}:iam::aws:policy/${each.key}"
}

resource "aws_eks_node_group" "spot" {
  count = local.node_groups

  cluster_name    = var.cluster_name
  node_group_name = "${var.name}-executors"
  node_role_arn   = aws_iam_role.nodes[0].arn
  subnet_ids      = coalesce(var.spot_nodes.subnet_ids, tolist(data.aws_eks_cluster.this[0].vpc_config[0].subnet_ids))
  capacity_type   = "SPOT"
  instance_types  = var.spot_nodes.instance_types
  disk_size       = var.spot_nodes.disk_gib
  tags            = var.tags
  depends_on      = [aws_iam_role_policy_attachment.nodes]

  scaling_config {
    min_size     = var.spot_nodes.min_size
    desired_size = var.spot_nodes.min_size
    max_size     = var.spot_nodes.max_size
  }

  # The chart's executors tolerate this. It keeps other pods from preventing scale-down.
  taint {
    key    = "coldfold/executors"
    value  = "true"
    effect = "NO_SCHEDULE"
  }

  lifecycle {
    # The Cluster Autoscaler sets it.
    ignore_changes = [scaling_config[0].desired_size]
  }
}
